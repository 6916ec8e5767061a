"""A reader for one lab's HDF5 recordings. Try it with: refold inspect session.h5 --plugin examples/lab_format.py

session.h5              attributes: lab_version, rate, joints
    take_0, take_1, ... attributes: goal, success
        cams/top/rgb    (frames, height, width, 3), and any other cameras beside it
        arm/angles      (frames, joints)
        arm/targets     (frames, joints)
"""

import h5py

import refold


@refold.register("lab")
class Lab(refold.Format):
    def recognises(self, location):
        if location.is_folder() or not h5py.is_hdf5(str(location)):
            return False
        with h5py.File(str(location)) as file:
            return "lab_version" in file.attrs

    def episodes(self, location, only_successes: bool = False):
        file = h5py.File(str(location))
        # HDF5 lists take_10 before take_2.
        takes = [file[name] for name in sorted(file, key=lambda name: int(name.removeprefix("take_")))]
        # The arrays stay in the file, and refold reads only the frames that it needs.
        episodes = [
            {**take, "goal": take.attrs["goal"], "episode/success": take.attrs["success"]}
            for take in takes
            if take.attrs["success"] or not only_successes
        ]
        joints = list(file.attrs["joints"])
        fields = {
            "arm/angles": {"role": "state", "names": joints, "unit": "rad"},
            "arm/targets": {"role": "action", "names": joints, "unit": "rad"},
            "goal": {"role": "instruction"},
        }
        return refold.from_episodes(episodes, fps=file.attrs["rate"], fields=fields)
