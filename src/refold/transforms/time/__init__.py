"""Steps that choose episodes and frames, or give a frame its neighbours."""
