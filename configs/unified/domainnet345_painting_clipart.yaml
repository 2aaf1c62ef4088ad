# Not yet run.
extends: common/unified_resnet34
data:
  source: domainnet/painting_train.txt
  target: domainnet/clipart_train.txt
  test: domainnet/clipart_test.txt
  extra_classes: [t-shirt]
unified: {every_class: true}
