_target_: mada.critics.geomloss.GeomlossCritic
blur: 0.2
reach: 0.7
