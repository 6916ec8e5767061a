"""The Open X-Embodiment datasets, and the repairs that each needs."""

from __future__ import annotations

from typing import NamedTuple

_CONVERTED = "_converted_externally_to_rlds"


class Repair(NamedTuple):
    summary: str = ""
    sections: str = ""
    """YAML."""


def _flip(summary: str, *cameras: str) -> Repair:
    keys = ", ".join(f"observation/{camera}" for camera in cameras)
    return Repair(
        f"{summary} turned from BGR to RGB",
        f"prepare:\n  # They were published as BGR. Remove this for a copy that is RGB already.\n"
        f"  - flip_channels: {{keys: [{keys}]}}\n",
    )


_BOTH_CAMERAS = _flip("both cameras", "image", "wrist_image")
_PLAIN = """
    bc_z berkeley_cable_routing berkeley_gnm_cory_hall berkeley_gnm_recon berkeley_gnm_sac_son bridge bridge_dataset
    cmu_play_fusion cmu_playing_with_food cmu_stretch columbia_cairlab_pusht_real dobbe droid fmb fmb_dataset
    fractal20220817_data imperialcollege_sawyer_wrist_cam jaco_play language_table
    nyu_door_opening_surprising_effectiveness robo_net roboturk taco_play toto uiuc_d3field viola
"""
_PLAIN_AND_CONVERTED = """
    asu_table_top austin_buds_dataset austin_sailor_dataset austin_sirius_dataset berkeley_mvp berkeley_rpt
    cmu_franka_exploration_dataset dlr_edan_shared_control dlr_sara_grid_clamp dlr_sara_pour furniture_bench_dataset
    iamlab_cmu_pickup_insert kaist_nonprehensile nyu_franka_play_dataset nyu_rot_dataset
    stanford_kuka_multimodal_dataset stanford_mask_vit stanford_robocook tokyo_u_lsmo ucsd_kitchen_dataset
    ucsd_pick_and_place_dataset utokyo_pr2_opening_fridge utokyo_pr2_tabletop_manipulation utokyo_xarm_bimanual
    utokyo_xarm_pick_and_place
"""

DATASETS = {
    **{name: Repair() for name in _PLAIN.split()},
    **{name + _CONVERTED: Repair() for name in _PLAIN_AND_CONVERTED.split()},
    "berkeley_autolab_ur5": _flip("the wrist camera", "hand_image"),
    "berkeley_fanuc_manipulation": _BOTH_CAMERAS,
    "kuka": Repair("only the successful episodes", "prepare:\n  - filter: {where: episode/success}\n"),
    f"maniskill_dataset{_CONVERTED}": Repair(
        "intrinsics tied to their cameras",
        "fields:\n"
        "  observation/main_camera_intrinsic_cv: {camera: observation/image}\n"
        "  observation/wrist_camera_intrinsic_cv: {camera: observation/wrist_image}\n",
    ),
    f"stanford_hydra_dataset{_CONVERTED}": _BOTH_CAMERAS,
    "utaustin_mutex": _BOTH_CAMERAS,
}

SHORT_NAMES = {
    short: name
    for name in DATASETS
    if name.endswith(_CONVERTED)
    for short in (name.removesuffix(_CONVERTED), name.removesuffix(_CONVERTED).removesuffix("_dataset"))
}
