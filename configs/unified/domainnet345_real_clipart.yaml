# Not yet run.
extends: common/unified_resnet34
data:
  source: domainnet/real_train.txt
  target: domainnet/clipart_train.txt
  test: domainnet/clipart_test.txt
unified: {every_class: true}
