extends: common/paper2_photos
data: {source: "visda2017/train/image_list.txt", target: "visda2017/validation/image_list.txt", test: "visda2017/validation/image_list.txt"}
