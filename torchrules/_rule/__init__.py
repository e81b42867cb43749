"""What the user wrote -> one flat primitive -> autograd, torch.func and the compiler."""
