# mice with its defaults, for peers.py: Rscript peers.R GAPS.csv OUT.csv M
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1], stringsAsFactors = TRUE, na.strings = "")
imputed <- mice::mice(table, m = as.integer(arguments[3]), seed = 1, printFlag = FALSE)
write.csv(mice::complete(imputed, "long")[names(table)], arguments[2], row.names = FALSE)
