# Not yet run. Train adapt/domainnet126_real_clipart first.
extends: [adapt/domainnet126_real_clipart, common/finetune_large]
init: runs/adapt/domainnet126_real_clipart
