"""What users define (tools, resources and prompts), and what their functions take and return."""
