"""Recording a step, scheduling its communication, checking the result and running it."""
