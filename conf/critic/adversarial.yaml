_target_: mada.critics.adversarial.AdversarialCritic
family: bounded  # bounded, lipschitz or hdh
width: 256
