"""Child jobs: those that a job's script submits."""
