"""LSTM and GRU layers, each as one kernel for all of its steps and directions."""

from trtbuild.plugins.recurrent.cells import Gru, Lstm

OPERATORS = (Lstm, Gru)
