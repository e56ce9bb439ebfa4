"""Tests of a log and of the assumptions that an estimate rests on."""
