# A VAE that generates new rows like those of a table. Run ../table/make_data.py first.
name: rentals-vae
trainer: {kind: vae}
data:
  train: ../table/rentals.csv
