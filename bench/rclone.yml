# For ./dev bench s3.
name: dtensor-rclone
channels:
  - conda-forge
dependencies:
  - rclone=1.73.3
