"""What people look at: the HTML report, and the views that a notebook shows."""
