extends: common/comparison
method: srdc
srdc: {width: 128, epochs: 10, source_sample: 2000}
