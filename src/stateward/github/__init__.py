"""The one GitHub API client, and the services that an Actions job can reach."""
