"""What a job runs within: threads, the machine's limits, the memory budget, spill files and progress."""
