"""`transom bench`, and the workloads and reports that `transom plan` shares."""
