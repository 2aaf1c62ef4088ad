# Not yet run.
extends: common/unified_resnet34
data:
  source: domainnet/real_train.txt
  target: domainnet/painting_train.txt
  test: domainnet/painting_test.txt
unified: {every_class: true}  # all but t-shirt, which is accepted
