# Not yet run. unified/officehome_art_clipart_after_adapt is its second stage.
extends: common/adapt_large
data:
  source: lists/office_home/labeled_source_images_Art.txt
  labelled: lists/office_home/labeled_target_images_Clipart_3.txt
  validation: lists/office_home/validation_target_images_Clipart_3.txt
  target: lists/office_home/unlabeled_target_images_Clipart_3.txt
  test: lists/office_home/unlabeled_target_images_Clipart_3.txt
