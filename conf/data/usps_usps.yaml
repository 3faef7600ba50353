name: usps_usps
