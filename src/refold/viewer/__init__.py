"""What people look at: the viewer, the HTML report that is a snapshot of it, and the views that a notebook shows."""
