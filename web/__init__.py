"""The dashboard: thin routes over the agent."""
