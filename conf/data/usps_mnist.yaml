name: usps_mnist
