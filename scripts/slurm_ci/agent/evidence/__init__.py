"""Judge what the probe recorded in a job: what failed, and whether the commit's own code ran."""
