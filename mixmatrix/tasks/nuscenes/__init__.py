"""3-D detection in LiDAR sweeps with DSVT."""
