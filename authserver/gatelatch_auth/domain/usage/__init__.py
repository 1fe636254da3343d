"""Call counts, for charts and quotas."""
