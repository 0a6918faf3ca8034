module detsample

go 1.19
