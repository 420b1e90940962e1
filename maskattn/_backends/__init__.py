"""The implementations in plain JAX, and the choice by platform."""
