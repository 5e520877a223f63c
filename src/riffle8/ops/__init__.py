"""Operations on plain tensors: check the arguments, choose a kernel, register with torch."""
