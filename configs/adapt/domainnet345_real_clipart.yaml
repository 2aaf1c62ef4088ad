# Not yet run. unified/domainnet345_real_clipart_after_adapt is its second stage.
extends: common/adapt_large
data:
  source: domainnet/real_train.txt
  target: domainnet/clipart_train.txt
  test: domainnet/clipart_test.txt
