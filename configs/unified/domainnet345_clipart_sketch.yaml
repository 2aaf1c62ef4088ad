# Not yet run.
extends: common/unified_resnet34
data:
  source: domainnet/clipart_train.txt
  target: domainnet/sketch_train.txt
  test: domainnet/sketch_test.txt
unified: {every_class: true}
