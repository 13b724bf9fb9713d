"""Brings container images to a worker: skopeo fetches them, and Apptainer unpacks them."""
