"""What `kvfold calibrate` measures and fits: FP8 scales, or latent projections."""
