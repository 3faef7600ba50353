backbone: lenet
