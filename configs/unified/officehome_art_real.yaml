# Not yet run.
extends: common/unified_resnet34
data:
  source: lists/office_home/labeled_source_images_Art.txt
  labelled: lists/office_home/labeled_target_images_Real_3.txt
  validation: lists/office_home/validation_target_images_Real_3.txt
  target: lists/office_home/unlabeled_target_images_Real_3.txt
  test: lists/office_home/unlabeled_target_images_Real_3.txt
