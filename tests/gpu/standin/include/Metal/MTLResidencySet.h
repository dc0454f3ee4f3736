// What macOS 15 added. The host looks for this file to learn whether the SDK has it.
#pragma once

#import <Foundation/Foundation.h>

@protocol MTLAllocation <NSObject>
@end

__attribute__((availability(macos, introduced = 15.0)))
@interface MTLResidencySetDescriptor : NSObject
@end

__attribute__((availability(macos, introduced = 15.0)))
@protocol MTLResidencySet<NSObject>
- (void)addAllocation:(id<MTLAllocation>)allocation;
- (void)removeAllocation:(id<MTLAllocation>)allocation;
- (void)commit;
- (void)requestResidency;
- (void)endResidency;
@end
