extends: common/comparison
method: mcd
mcd: {width: 128}
