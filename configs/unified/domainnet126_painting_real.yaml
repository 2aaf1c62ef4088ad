# Not yet run.
extends: common/unified_resnet34
data:
  source: lists/domainnet126/labeled_source_images_painting.txt
  labelled: lists/domainnet126/labeled_target_images_real_3.txt
  validation: lists/domainnet126/validation_target_images_real_3.txt
  target: lists/domainnet126/unlabeled_target_images_real_3.txt
  test: lists/domainnet126/unlabeled_target_images_real_3.txt
