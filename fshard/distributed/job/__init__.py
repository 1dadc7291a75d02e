"""Starting or joining a job, and making a mesh of its processes."""
