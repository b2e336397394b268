"""Sample completions on a vLLM server, which is sent the policy's weights after each step."""
