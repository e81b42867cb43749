"""What the user wrote: a rule's class, the arguments of a call, and errors that point at either."""
