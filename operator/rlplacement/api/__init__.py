"""The resource, the plan and the other formats that cross a process boundary."""
