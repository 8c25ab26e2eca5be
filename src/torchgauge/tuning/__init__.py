"""The search for the fastest correct way to run a step, judged by measurements or by estimates."""
