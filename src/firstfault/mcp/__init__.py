"""`firstfault mcp`: the reports as tools for a coding agent, over the Model Context Protocol.

Only `server` imports the SDK, which is an optional extra. SKILL.md is the skill file.
"""
