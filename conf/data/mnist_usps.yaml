name: mnist_usps
