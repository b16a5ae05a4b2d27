"""Call functions in worker processes, isolated from each other. Nothing here depends on suites or jobs."""
