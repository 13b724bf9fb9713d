#!/bin/sh
exec sky down --yes "$PACELINE_PILOT"
