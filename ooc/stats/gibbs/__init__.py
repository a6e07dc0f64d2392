"""The block Gibbs sampler on Gram matrices and score vectors, and the prior that it learns."""
