# Not yet run. unified/domainnet126_real_clipart_after_adapt is its second stage.
extends: common/adapt_large
data:
  source: lists/domainnet126/labeled_source_images_real.txt
  labelled: lists/domainnet126/labeled_target_images_clipart_3.txt
  validation: lists/domainnet126/validation_target_images_clipart_3.txt
  target: lists/domainnet126/unlabeled_target_images_clipart_3.txt
  test: lists/domainnet126/unlabeled_target_images_clipart_3.txt
