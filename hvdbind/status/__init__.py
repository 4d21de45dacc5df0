"""What a job tells of itself: to `hvdrun --status`, in a stall's report and when it fails."""
