// A thread's first n sums, as the operands of an `asm` and by their names in it.
#pragma once

#define INFINIOPS_FOUR(b) "+f"(sums[b][0]), "+f"(sums[b][1]), "+f"(sums[b][2]), "+f"(sums[b][3])
#define INFINIOPS_SUMS_4 INFINIOPS_FOUR(0)
#define INFINIOPS_SUMS_8 INFINIOPS_SUMS_4, INFINIOPS_FOUR(1)
#define INFINIOPS_SUMS_16 INFINIOPS_SUMS_8, INFINIOPS_FOUR(2), INFINIOPS_FOUR(3)
#define INFINIOPS_SUMS_24 INFINIOPS_SUMS_16, INFINIOPS_FOUR(4), INFINIOPS_FOUR(5)
#define INFINIOPS_SUMS_32 INFINIOPS_SUMS_24, INFINIOPS_FOUR(6), INFINIOPS_FOUR(7)
#define INFINIOPS_SUMS_40 INFINIOPS_SUMS_32, INFINIOPS_FOUR(8), INFINIOPS_FOUR(9)
#define INFINIOPS_SUMS_48 INFINIOPS_SUMS_40, INFINIOPS_FOUR(10), INFINIOPS_FOUR(11)
#define INFINIOPS_SUMS_56 INFINIOPS_SUMS_48, INFINIOPS_FOUR(12), INFINIOPS_FOUR(13)
#define INFINIOPS_SUMS_64 INFINIOPS_SUMS_56, INFINIOPS_FOUR(14), INFINIOPS_FOUR(15)
#define INFINIOPS_SUMS_72 INFINIOPS_SUMS_64, INFINIOPS_FOUR(16), INFINIOPS_FOUR(17)
#define INFINIOPS_SUMS_80 INFINIOPS_SUMS_72, INFINIOPS_FOUR(18), INFINIOPS_FOUR(19)
#define INFINIOPS_SUMS_88 INFINIOPS_SUMS_80, INFINIOPS_FOUR(20), INFINIOPS_FOUR(21)
#define INFINIOPS_SUMS_96 INFINIOPS_SUMS_88, INFINIOPS_FOUR(22), INFINIOPS_FOUR(23)
#define INFINIOPS_SUMS_104 INFINIOPS_SUMS_96, INFINIOPS_FOUR(24), INFINIOPS_FOUR(25)
#define INFINIOPS_SUMS_112 INFINIOPS_SUMS_104, INFINIOPS_FOUR(26), INFINIOPS_FOUR(27)
#define INFINIOPS_SUMS_120 INFINIOPS_SUMS_112, INFINIOPS_FOUR(28), INFINIOPS_FOUR(29)
#define INFINIOPS_SUMS_128 INFINIOPS_SUMS_120, INFINIOPS_FOUR(30), INFINIOPS_FOUR(31)
#define INFINIOPS_NAMES_4 "%0, %1, %2, %3"
#define INFINIOPS_NAMES_8 INFINIOPS_NAMES_4 ", %4, %5, %6, %7"
#define INFINIOPS_NAMES_16 INFINIOPS_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define INFINIOPS_NAMES_24 INFINIOPS_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define INFINIOPS_NAMES_32 INFINIOPS_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define INFINIOPS_NAMES_40 INFINIOPS_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define INFINIOPS_NAMES_48 INFINIOPS_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define INFINIOPS_NAMES_56 INFINIOPS_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define INFINIOPS_NAMES_64 INFINIOPS_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define INFINIOPS_NAMES_72 INFINIOPS_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define INFINIOPS_NAMES_80 INFINIOPS_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define INFINIOPS_NAMES_88 INFINIOPS_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define INFINIOPS_NAMES_96 INFINIOPS_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define INFINIOPS_NAMES_104 INFINIOPS_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define INFINIOPS_NAMES_112 INFINIOPS_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define INFINIOPS_NAMES_120 INFINIOPS_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define INFINIOPS_NAMES_128 INFINIOPS_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

// Each width of product: its columns, its sums, and the names of the operands that follow those.
#define INFINIOPS_FOR_WGMMA_WIDTHS(X)                                 \
  X(8, 4, "%4", "%5", "%6", "%7", "%8", "%9", "%10")                  \
  X(16, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14")             \
  X(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")          \
  X(48, 24, "%24", "%25", "%26", "%27", "%28", "%29", "%30")          \
  X(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")          \
  X(80, 40, "%40", "%41", "%42", "%43", "%44", "%45", "%46")          \
  X(96, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54")          \
  X(112, 56, "%56", "%57", "%58", "%59", "%60", "%61", "%62")         \
  X(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")         \
  X(144, 72, "%72", "%73", "%74", "%75", "%76", "%77", "%78")         \
  X(160, 80, "%80", "%81", "%82", "%83", "%84", "%85", "%86")         \
  X(176, 88, "%88", "%89", "%90", "%91", "%92", "%93", "%94")         \
  X(192, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102")      \
  X(208, 104, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
  X(224, 112, "%112", "%113", "%114", "%115", "%116", "%117", "%118") \
  X(240, 120, "%120", "%121", "%122", "%123", "%124", "%125", "%126") \
  X(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
