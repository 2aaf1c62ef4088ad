# Landbird or waterbird, where the source's backgrounds mislead.
extends: adapt/waterbirds_200
data: {source: "waterbirds:source", target: "waterbirds:target", test: "waterbirds:target"}
